# Arguments as they would be typed. Those that you type win.
- data=text
- model.lr=tag(log,interval(3e-4,5e-3))
- model.beta2=0.9,0.99,0.999
- model.auxiliary_weight=tag(log,interval(0.008,0.125))
- sweep.trials=20
