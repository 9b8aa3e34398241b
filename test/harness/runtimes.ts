/** How each container runtime is set up, started and given images. */
import { WORKLOAD_IMAGE } from "./images.ts";
import type { NodeLayout } from "./layout.ts";
import { CNI_BIN_DIR, CNI_CONFIG_DIR } from "./node-config.ts";

export interface RuntimeOptions {
  /** Default: true. */
  readonly nri: boolean;
  /** Whether the runtime applies the huge page limits that kubelet asks for. Default: containerd does not, CRI-O always. */
  readonly hugetlb: boolean;
}

export interface Runtime {
  readonly name: "containerd" | "crio";
  readonly socket: string;
  /** Succeeds once the latest start serves. */
  readonly readyScript: string;
  command(node: NodeLayout, options: Partial<RuntimeOptions>): { argv: string[]; files: Record<string, string> };
  /** Takes an OCI archive. */
  importCommand(archive: string, image: string): string[];
}

export function containerd(socket = "/run/containerd/containerd.sock"): Runtime {
  return {
    name: "containerd",
    socket,
    readyScript: `test -S ${socket}
      grep -E 'starting containerd|successfully booted' /var/log/containerd.log | tail -n 1 | grep booted`,
    command: (node, options) => ({
      argv: ["containerd", "--config=/run/harness/containerd.toml"],
      files: { "/run/harness/containerd.toml": containerdConfig(node, options) },
    }),
    importCommand: (archive) => ["ctr", `--address=${socket}`, "--namespace=k8s.io", "images", "import", archive],
  };
}

/** Version 2 of the format, which containerd 1.7 and 2 both read. */
function containerdConfig(node: NodeLayout, options: Partial<RuntimeOptions>): string {
  const { nri = true, hugetlb = false } = options;
  return `version = 2
[plugins."io.containerd.internal.v1.opt"]
path = "/run/containerd/opt"
[plugins."io.containerd.nri.v1.nri"]
disable = ${!nri}
plugin_request_timeout = "${node.nriTimeoutSeconds}s"
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "${WORKLOAD_IMAGE}"
enable_cdi = true
disable_apparmor = true
disable_hugetlb_controller = ${!hugetlb}
# Lowering a score takes CAP_SYS_RESOURCE, which root lacks on some CI machines.
restrict_oom_score_adj = ${node.cgroupDriver !== "systemd"}
[plugins."io.containerd.grpc.v1.cri".cni]
bin_dir = "${CNI_BIN_DIR}"
conf_dir = "${CNI_CONFIG_DIR}"
# One program less to start for each pod.
use_internal_loopback = true
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
options = { BinaryName = "${node.ociRuntime}", SystemdCgroup = ${node.cgroupDriver === "systemd"} }
`;
}

const CRIO_SOCKET = "/run/crio/crio.sock";

export const crio: Runtime = {
  name: "crio",
  socket: CRIO_SOCKET,
  readyScript: `crio status --socket=${CRIO_SOCKET} info`,
  command: (node, options) => ({
    argv: ["crio"],
    files: {
      "/etc/crio/crio.conf": crioConfig(node, options),
      "/etc/containers/storage.conf": CRIO_STORAGE,
    },
  }),
  importCommand: (archive, image) => ["skopeo", "copy", `oci-archive:${archive}`, `containers-storage:${image}`],
};

const CRIO_STORAGE = `[storage]
driver = "overlay"
graphroot = "/var/lib/containers/storage"
runroot = "/run/containers/storage"
`;

function crioConfig(node: NodeLayout, { nri = true }: Partial<RuntimeOptions>): string {
  return `[crio]
# After a power cut it would drop its images, and the guest has no registry to pull them from again.
internal_repair = false
[crio.runtime]
default_runtime = "${node.ociRuntime}"
cgroup_manager = "${node.cgroupDriver}"
disable_hostport_mapping = true
runtimes.runc.runtime_root = "/run/runc"
runtimes.crun.runtime_root = "/run/crun"
[crio.image]
pause_image = "${WORKLOAD_IMAGE}"
pause_command = ""
[crio.network]
network_dir = "${CNI_CONFIG_DIR}"
plugin_dirs = ["${CNI_BIN_DIR}"]
[crio.nri]
enable_nri = ${nri}
nri_plugin_request_timeout = "${node.nriTimeoutSeconds}s"
`;
}
