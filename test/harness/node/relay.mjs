// Runs in the node's network namespace, and carries connections from a listener on the host to the API server.
import { connect } from "node:net";

process.on("disconnect", () => process.exit());
process.on("message", (target, listener) => {
  listener.on("connection", (client) => {
    const server = connect({ ...target, noDelay: true });
    client.setNoDelay();
    client.on("error", () => server.destroy()).pipe(server);
    server.on("error", () => client.destroy()).pipe(client);
  });
  process.send("listening");
});
