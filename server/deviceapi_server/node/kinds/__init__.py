"""The API's side of the node: the verbs and write rules of `Gpu`, and the `GpuNode` object."""
