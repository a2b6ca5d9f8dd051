"""The types of the conditions that the server owns on a discovered GPU. No setting may name one."""

from deviceapi.internal.vocabulary import CDI_READY, DEGRADED, NVML_READY, OFFERED, READY

SERVER_CONDITIONS = (READY, NVML_READY, CDI_READY, DEGRADED, OFFERED)
