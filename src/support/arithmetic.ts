/** What `Math` lacks for bigint. */

export function sum(values: readonly bigint[]): bigint {
  return values.reduce((total, value) => total + value, 0n);
}

export function min(a: bigint, b: bigint): bigint {
  return a < b ? a : b;
}

export function max(a: bigint, b: bigint): bigint {
  return a > b ? a : b;
}

/** `a` less `b`, and never negative. */
export function excess(a: bigint, b: bigint): bigint {
  return max(a - b, 0n);
}

export function roundDown(value: bigint, step: bigint): bigint {
  return value - (value % step);
}

export function roundUp(value: bigint, step: bigint): bigint {
  return roundDown(value + step - 1n, step);
}
