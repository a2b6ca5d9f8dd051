"""What the tests of burn-in share."""

from tests.support.commands import call_ctl


async def ctl(*arguments):
    """The exit code of `device-ctl`, and all that it printed, with single spaces."""
    done = await call_ctl(*arguments)
    return done.returncode, " ".join((done.stdout + done.stderr).split())


async def upgrade_driver(node):
    await node.stop()
    await node.reload_driver("999.1")
    await node.start()
