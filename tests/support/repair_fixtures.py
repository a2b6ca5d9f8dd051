"""Fixtures for the first node of the `cluster` fixture, which the tests of repair and of burn-in each define."""

import pytest


@pytest.fixture
def node(cluster):
    return cluster.nodes["node-0"]


@pytest.fixture
def kubelet(cluster):
    return cluster.kubelets["node-0"]


@pytest.fixture
def gpus(cluster):
    return cluster.clients["node-0"]
