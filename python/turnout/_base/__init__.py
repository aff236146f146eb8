"""Helpers that know nothing of weights or layers: arguments, devices, files and the terminal."""

VERSION = "0.1.0"
