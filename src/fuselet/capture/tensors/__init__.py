"""The tensors of a trace: proxies, the real memory behind them, and the regions that compute them."""
