"""Serves from many machines, on Ray Serve. Nothing else imports this package, so a single server needs no Ray."""

from server.ray.deployments import build_app

__all__ = ["build_app"]
