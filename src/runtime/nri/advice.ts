export const NRI_ADVICE =
  "Turn NRI on in the container runtime and restart it (containerd: disable = false under " +
  '[plugins."io.containerd.nri.v1.nri"]; CRI-O: enable_nri = true under [crio.nri])';
