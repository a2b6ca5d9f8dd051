"""Runs commands on the node, such as a reset or a burn-in, so that their outcome outlasts the agent."""
