"""From one photo to a judged file. The page, the commands and the experiments all call these."""
