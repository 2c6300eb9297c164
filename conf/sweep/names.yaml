# Arguments as they would be typed. Those that you type win.
- data=stage2
- model.lr=tag(log,interval(5e-4,8e-3))
- model.network.bridge.width=128,256,512
- model.network.bridge.dropout=interval(0,0.2)
- sweep.share_stage1=true
- sweep.trials=20
