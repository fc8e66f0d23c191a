"""`eta calibrate`, `eta eval` and `eta placement`: measuring one's own deployment."""
