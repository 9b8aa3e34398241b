# The pods of the demo and docs/tutorial.md on kind. The agent's image already has iproute2.
FROM nodealloc:dev
RUN { command -v iperf3 && command -v redis-server; } >/dev/null || { apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends iperf3 redis-server; }
ENTRYPOINT []
CMD ["sh", "-c", "trap 'exit 0' TERM; sleep 2147483647 & wait"]
