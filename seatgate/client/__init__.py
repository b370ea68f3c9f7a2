"""What the client commands share: the connection, retries and the batch runner."""
