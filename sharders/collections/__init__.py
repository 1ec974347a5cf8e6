"""TorchRec's sharded collections, changed so that the plan does not decide what is learned."""
