"""Tables, plots and exports of a log."""
