"""Connected clients, and the handlers for their requests to the front."""
