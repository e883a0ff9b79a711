"""The sockets that the front listens on, and the services behind them."""
