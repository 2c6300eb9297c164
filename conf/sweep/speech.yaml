# Arguments as they would be typed. Those that you type win.
- data=speech
- model.lr=tag(log,interval(1e-3,8e-3))
- model.network.dropout=interval(0,0.3)
- model.augment.speed=interval(0.05,0.25)
- model.augment.time_masks_per_second=interval(0.5,3)
- sweep.trials=20
