"""`mode: clients`: ranks simulate many federated clients, as Oort, PyramidFL and FedScale do."""
