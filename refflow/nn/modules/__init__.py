"""The layers, one family to a file. `refflow.nn` exports them."""
