"""Other people's tools: our table in their models, their models under our score, and the code of a morph export."""
