"""Calls to an AWS account."""
