"""Keeps the server's CDI specs within what the policy's NVIDIA Container Toolkit can run."""

from deviceapi.internal.runtime.text import quote
from deviceapi_deploy._policy import Spec, Variable, Version, version_in
from deviceapi_deploy._transform import join_path

_DISABLED_HOOKS = "CDI_DISABLE_HOOKS"
_HOOKS_SINCE = {
    "enable-cuda-compat": Version(1, 17, 5),
    "disable-device-node-modification": Version(1, 18, 0),
    "update-application-profile": Version(1, 20, 0),
}
_SKIPS_UNKNOWN_HOOKS_SINCE = Version(1, 18, 0)
_HOOK_PROGRAM_SINCE = Version(1, 16, 0)


def toolkit_variables(spec: Spec, warnings: list[str]) -> list[Variable]:
    """Returns the variables that an old toolkit needs. The caller puts `devicePlugin.env` after them, so it wins."""
    tag = spec.toolkit.version or spec.toolkit.image
    version = version_in(tag) if spec.toolkit.enabled else None
    if version is None:
        if spec.cdi.enabled and (tag or not spec.toolkit.enabled):
            cause = f"{quote(tag)} shows no version" if spec.toolkit.enabled else "is off, so the hosts have their own"
            warnings.append(
                f"spec.toolkit {cause}; if the toolkit is older than 1.18, "
                f"set {_DISABLED_HOOKS}={','.join(_HOOKS_SINCE)} in spec.devicePlugin.env"
            )
        return []
    if version >= _SKIPS_UNKNOWN_HOOKS_SINCE:
        return []

    lacking = [hook for hook, since in _HOOKS_SINCE.items() if version < since]
    variables = [Variable(name=_DISABLED_HOOKS, value=",".join(lacking))]
    if spec.cdi.enabled and version < _HOOK_PROGRAM_SINCE:
        program = join_path(spec.toolkit.install_dir, "toolkit/nvidia-ctk")
        variables.append(Variable(name="NVIDIA_CDI_HOOK_PATH", value=program))
    if spec.cdi.enabled:
        warnings += _hook_warnings(lacking, spec, tag)
    return variables


def _hook_warnings(lacking: list[str], spec: Spec, tag: str) -> list[str]:
    if any("cdi-disable-hooks" in argument for argument in spec.device_plugin.args):
        return [f"the toolkit {quote(tag)} lacks the CDI hooks {', '.join(lacking)}; name them in --cdi-disable-hooks"]
    users = {each.name: each.value for each in spec.device_plugin.env}.get(_DISABLED_HOOKS)
    if users is None:
        return [f"the toolkit {quote(tag)} lacks the CDI hooks {', '.join(lacking)}, so they are left out"]
    disabled = {word.strip() for word in users.split(",")}
    if still_run := [hook for hook in lacking if not {hook, "all"} & disabled]:
        return [
            f"GPU pods may not start: the toolkit {quote(tag)} lacks the CDI hooks {', '.join(still_run)}; "
            f"add them to {_DISABLED_HOOKS} in spec.devicePlugin.env"
        ]
    return []
