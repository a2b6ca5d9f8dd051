"""Names that the server and the client must agree on, and that the schema does not carry."""

READ_VERBS = ("get", "list", "watch", "watch_batches")
WRITE_VERBS = ("create", "update", "update_status", "set_condition", "remove_condition", "patch", "delete")

# Types of a Gpu's conditions.
CORDON = "OperatorReady"
DEGRADED = "device.nvidia.com/Degraded"

# The writer of what the server itself does, and what the SDK adds to its user's own user agent.
SERVER_WRITER = "device-apiserver"
SDK_USER_AGENT = "node-device-api"


def cordon_type(holder: str) -> str:
    """The type of a cordon that is one holder's own, or of the plain one."""
    return f"{holder}.{CORDON}" if holder else CORDON


def is_cordon(type: str) -> bool:
    return type == CORDON or type.endswith(f".{CORDON}")
