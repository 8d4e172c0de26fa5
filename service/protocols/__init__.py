"""What requests and replies mean: our own routes, the Open Inference Protocol, and OpenAPI."""
