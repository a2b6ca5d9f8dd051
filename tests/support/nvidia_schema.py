"""NVIDIA's schema without our additions, in both layouts, built apart from our own .proto files."""

from types import SimpleNamespace

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, timestamp_pb2

SERVICE = "/nvidia.nvsentinel.v1alpha1.GpuService/"

# Fields are numbered from 1 in the order given. They are strings unless said, and * repeats.
_SHARED = {
    "Empty": "",
    "ObjectMeta": "name resource_version namespace uid generation:int64 creation_timestamp:Timestamp",
    "ListMeta": "resource_version",
    "Condition": "type status last_transition_time:Timestamp reason message",
    "GpuSpec": "uuid",
    "GpuStatus": "conditions:*Condition recommended_action",
    "Gpu": "metadata:ObjectMeta spec:GpuSpec status:GpuStatus",
    "GpuList": "metadata:ListMeta items:*Gpu",
    "GetGpuResponse": "gpu:Gpu",
    "ListGpusResponse": "gpu_list:GpuList",
    "WatchGpusResponse": "type object:Gpu",
}
_CURRENT = {
    "Options": "resource_version",
    "GetGpuRequest": "name namespace opts:Options",
    "ListGpusRequest": "namespace opts:Options",
    "WatchGpusRequest": "namespace opts:Options",
    "CreateGpuRequest": "gpu:Gpu opts:Empty",
    "UpdateGpuRequest": "gpu:Gpu opts:Empty",
    "UpdateGpuStatusRequest": "gpu:Gpu opts:Empty",
    "DeleteGpuRequest": "name namespace opts:Empty",
}
_FIRST = {
    "Options": "resource_version namespace",
    "GetGpuRequest": "name opts:Options",
    "ListGpusRequest": "opts:Options",
    "WatchGpusRequest": "opts:Options",
}


def _build(messages):
    file = descriptor_pb2.FileDescriptorProto(
        name="nvidia.proto", package="nvidia", syntax="proto3", dependency=["google/protobuf/timestamp.proto"]
    )
    for name, fields in messages.items():
        message = file.message_type.add(name=name)
        for number, text in enumerate(fields.split(), 1):
            field_name, _, kind = text.partition(":")
            field = message.field.add(
                name=field_name, number=number, label="LABEL_REPEATED" if "*" in kind else "LABEL_OPTIONAL"
            )
            if kind in ("", "int64"):
                field.type = field.TYPE_INT64 if kind else field.TYPE_STRING
            else:
                field.type = field.TYPE_MESSAGE
                field.type_name = ".google.protobuf.Timestamp" if kind == "Timestamp" else f".nvidia.{kind.lstrip('*')}"
    pool = descriptor_pool.DescriptorPool()
    pool.AddSerializedFile(timestamp_pb2.DESCRIPTOR.serialized_pb)
    pool.Add(file)
    return SimpleNamespace(
        **{name: message_factory.GetMessageClass(pool.FindMessageTypeByName(f"nvidia.{name}")) for name in messages}
    )


current = _build(_SHARED | _CURRENT)
first = _build(_SHARED | _FIRST)


class NvidiaClient:
    """Like NVIDIA's Go SDK, it drops the fields that it does not know."""

    def __init__(self, channel, schema=current):
        self._channel, self._schema = channel, schema

    def _parser(self, name):
        def parse(data):
            message = getattr(self._schema, name).FromString(data)
            message.DiscardUnknownFields()
            return message

        return parse

    def call(self, method, **fields):
        response = f"{method}Response" if method[0] in "GLW" else "Empty" if method == "DeleteGpu" else "Gpu"
        kind = self._channel.unary_stream if method == "WatchGpus" else self._channel.unary_unary
        request = getattr(self._schema, f"{method}Request")(**fields)
        return kind(SERVICE + method, response_deserializer=self._parser(response))(
            request.SerializeToString(), timeout=30
        )
