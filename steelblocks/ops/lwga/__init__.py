"""The operations of LWGA's branches and mixer."""
