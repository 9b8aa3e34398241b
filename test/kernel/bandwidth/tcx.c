// Attaches a tcx program, as an eBPF datapath would, prints a line, and holds it until it is killed.
//
//   tcx LINK ingress|egress pass           accept each packet, so that no filter sees it
//   tcx LINK ingress|egress next           only watch
//   tcx LINK ingress        forward OTHER  send IPv4 straight out of OTHER
//   tcx LINK ingress        deliver OTHER  hand IPv4 to the far end of the veth OTHER
#include <arpa/inet.h>
#include <linux/bpf.h>
#include <linux/if_ether.h>
#include <net/if.h>
#include <stddef.h>
#include <stdio.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

// Headers before Linux 6.6 lack these.
enum { ATTACH_INGRESS = 46, ATTACH_EGRESS = 47, VERDICT_NEXT = -1, VERDICT_PASS = 0 };

#define SET(reg, value) {.code = BPF_ALU64 | BPF_MOV | BPF_K, .dst_reg = (reg), .imm = (value)}
#define EXIT {.code = BPF_JMP | BPF_EXIT}

int main(int argc, char **argv) {
  if (argc < 4) return 2;
  const char *mode = argv[3];
  struct bpf_insn constant[] = {SET(0, strcmp(mode, "next") ? VERDICT_PASS : VERDICT_NEXT), EXIT};
  struct bpf_insn redirect[] = {
      {.code = BPF_LDX | BPF_MEM | BPF_W, .dst_reg = 2, .src_reg = 1, .off = offsetof(struct __sk_buff, protocol)},
      {.code = BPF_JMP | BPF_JEQ | BPF_K, .dst_reg = 2, .off = 2, .imm = htons(ETH_P_IP)},
      SET(0, VERDICT_NEXT),
      EXIT,
      SET(1, argc > 4 ? if_nametoindex(argv[4]) : 0),
      SET(2, 0),
      SET(3, 0),
      SET(4, 0),
      {.code = BPF_JMP | BPF_CALL, .imm = strcmp(mode, "deliver") ? BPF_FUNC_redirect_neigh : BPF_FUNC_redirect_peer},
      EXIT,
  };

  union bpf_attr request;
  memset(&request, 0, sizeof request);
  request.prog_type = BPF_PROG_TYPE_SCHED_CLS;
  request.insns = (unsigned long)(argc > 4 ? redirect : constant);
  request.insn_cnt = (argc > 4 ? sizeof redirect : sizeof constant) / sizeof(struct bpf_insn);
  request.license = (unsigned long)"Apache-2.0";
  int program = syscall(SYS_bpf, BPF_PROG_LOAD, &request, sizeof request);
  if (program < 0) return perror("cannot load the program"), 1;

  memset(&request, 0, sizeof request);
  request.link_create.prog_fd = program;
  request.link_create.target_ifindex = if_nametoindex(argv[1]);
  request.link_create.attach_type = strcmp(argv[2], "egress") ? ATTACH_INGRESS : ATTACH_EGRESS;
  if (syscall(SYS_bpf, BPF_LINK_CREATE, &request, sizeof request) < 0) {
    return perror("cannot attach the program (tcx needs Linux 6.6)"), 1;
  }
  puts("attached");
  fflush(stdout);
  pause();
}
