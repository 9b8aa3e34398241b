// Maps memory, writes to every page, and prints one line that says what the kernel did.
//
//   memory-probe LABEL anon|huge|unreserved|FILE MEBIBYTES [hold]
//
// The line is LABEL followed by the mapping's entry in numa_maps, by "refused" and the error, or by "SIGBUS".
// `unreserved` maps huge pages without reserving them, so only a write can fail. With `hold` the pages are kept.
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

static char bus_error[128];

static void on_bus_error(int signal_number) {
  (void)signal_number;
  _exit(write(STDOUT_FILENO, bus_error, strlen(bus_error)) < 0);
}

static char *map(const char *kind, size_t size) {
  const int access = PROT_READ | PROT_WRITE, anonymous = MAP_PRIVATE | MAP_ANONYMOUS;
  if (strcmp(kind, "huge") == 0) return mmap(NULL, size, access, anonymous | MAP_HUGETLB, -1, 0);
  if (strcmp(kind, "unreserved") == 0) return mmap(NULL, size, access, anonymous | MAP_HUGETLB | MAP_NORESERVE, -1, 0);
  if (strcmp(kind, "anon") == 0) {
    // An inaccessible border keeps the kernel from merging the mapping with a neighbour.
    const size_t border = 1 << 21;
    char *area = mmap(NULL, size + 2 * border, PROT_NONE, anonymous, -1, 0);
    return area == MAP_FAILED || mprotect(area + border, size, access) != 0 ? MAP_FAILED : area + border;
  }
  const int file = open(kind, O_RDWR | O_CREAT | O_EXCL, 0600);
  if (file < 0 || unlink(kind) != 0 || ftruncate(file, size) != 0) return MAP_FAILED;
  return mmap(NULL, size, access, MAP_SHARED, file, 0);
}

int main(int argc, char **argv) {
  if (argc < 4) return 2;
  const char *label = argv[1];
  const size_t size = strtoul(argv[3], NULL, 10) << 20;
  snprintf(bus_error, sizeof bus_error, "%s SIGBUS\n", label);
  signal(SIGBUS, on_bus_error);

  volatile char *memory = map(argv[2], size);
  if (memory == MAP_FAILED) return printf("%s refused %s\n", label, strerror(errno)) < 0;
  for (size_t offset = 0; offset < size; offset += 4096) memory[offset] = 1;

  char line[1024];
  FILE *maps = fopen("/proc/self/numa_maps", "r");
  while (maps && fgets(line, sizeof line, maps)) {
    if (strtoul(line, NULL, 16) == (unsigned long)memory) printf("%s %s", label, line);
  }
  if (!maps) printf("%s touched\n", label);
  fflush(stdout);
  if (argc > 4) pause();
  return 0;
}
