"""The mixins, one for each verb, from which device-codegen composes a kind's typed client."""
