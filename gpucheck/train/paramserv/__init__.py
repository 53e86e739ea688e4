"""`mode: paramserv`: fixed sites train one model through a parameter server, as in SystemDS."""
