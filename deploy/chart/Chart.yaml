apiVersion: v2
name: node-device-api
description: The Device API server and GPU device plugin, on each node
type: application
version: 0.3.0
appVersion: 0.3.0
