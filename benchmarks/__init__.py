"""`make bench`: us, beside the official Kubernetes client (the peer) and bare grpc.aio (the floor)."""
