"""INT8 exports: calibration through `calib`, and the accuracy budget."""
