"""`eta review`: read the gateway's review logs. It needs none of the `eval` extra."""
