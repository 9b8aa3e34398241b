/** Senders and receivers need little time, but must get it on a busy machine. */
export const PROMPTLY = ["nice", "-n", "-20"];
export const IPERF = [...PROMPTLY, "iperf3"];

/** From a client's JSON report. With `--json`, iperf3 may fail and still exit with 0. */
export function receivedIn(report: string): { bytes: number; bits_per_second: number } {
  const { error, end } = JSON.parse(report);
  if (!end?.sum_received) throw new Error(`iperf3 failed: ${error}`);
  return end.sum_received;
}
