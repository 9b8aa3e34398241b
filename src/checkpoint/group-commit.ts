/**
 * Shares one slow `commit` among the callers that arrive while another is running. A caller is only ever answered by
 * a commit that began after its call, since an earlier one may have missed its change.
 */
export function groupCommit(commit: () => Promise<void>): () => Promise<void> {
  let latest: Promise<void> = Promise.resolve();
  let waiting: Promise<void> | undefined;
  const begin = (): Promise<void> => {
    waiting = undefined;
    return commit();
  };
  return () => {
    waiting ??= latest.then(begin, begin);
    latest = waiting;
    return waiting;
  };
}
