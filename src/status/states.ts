// Apart from the schema, so that the agent can list them without loading it.
export const CLAIM_STATES = [
  "Pending",
  "Reserved",
  "Preparing",
  "Prepared",
  "Enforced",
  "Refused",
  "Stale",
  "Orphaned",
  "Unknown",
] as const;

export const DEVICE_STATES = ["Free", "PartlyAllocated", "Allocated", "Unavailable", "Unknown"] as const;
