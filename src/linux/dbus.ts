// A file of its own in the bundle, which is loaded only once a cgroup under systemd has a value of ours.
export { createClient, DBusError, Variant, variantValue } from "dbus-native";
