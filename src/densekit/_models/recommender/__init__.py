"""Recommendation by a Boltzmann machine."""
