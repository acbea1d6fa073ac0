"""Vecchia's approximation: each point is predicted from its nearest neighbours."""
