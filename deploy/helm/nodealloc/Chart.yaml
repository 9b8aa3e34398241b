apiVersion: v2
name: nodealloc
description: A DRA driver for cores, NUMA memory, huge pages, NIC bandwidth and disk I/O that also shows every driver's claims
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.34.0-0"
keywords: [dra, numa, hugepages, bandwidth, iops]
