# Arguments as they would be typed. Those that you type win.
- data=images
- model.lr=tag(log,interval(2e-3,2e-2))
- model.loss.r1_weight=tag(log,interval(0.03,3))
- model.augment=[],[translation]
- sweep.trials=20
