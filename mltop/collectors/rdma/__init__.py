"""RDMA ports: their traffic, their health, and who holds them."""
