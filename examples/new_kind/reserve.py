"""Uses a kind of your own. In this folder:

device-codegen reservation.proto --out reservations
PYTHONPATH=. device-fake-server --kind reservations &
python reserve.py  # after the export line that the server prints
"""

import asyncio
from datetime import timedelta

from reservations import Reservation, ReservationSpec

from deviceapi.v1alpha1 import Condition, ObjectMeta
from deviceapi_client import Clientset, InformerFactory


async def main() -> None:
    async with Clientset() as clientset:
        reservations = clientset.resource(Reservation, "team-a")
        spec = ReservationSpec(gpus=2, length=timedelta(hours=4))
        await reservations.create(Reservation(metadata=ObjectMeta(name="tonight"), spec=spec))
        await reservations.set_condition("tonight", Condition(type="Granted", status="True"))

        async with InformerFactory(clientset) as informers:
            informer = informers.informer_for(Reservation)
            await informer.wait_for_sync()
            for found in informer.lister.list():
                print(found.key, found.spec.gpus, found.spec.length, found.status.conditions[0].type)


if __name__ == "__main__":
    asyncio.run(main())
