# Arguments as they would be typed. Those that you type win.
- data=ud
- model.lr=tag(log,interval(1e-3,8e-3))
- model.network.dropout=interval(0.2,0.5)
- model.network.word_width=256,384,512
- sweep.trials=20
