"""The running gateway: its parts, its routes and the path of a request."""
