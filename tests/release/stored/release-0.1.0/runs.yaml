trusted: points_project,spirals,pytorch_lightning
runs:
  autoencoder:
    arguments: threads=1 checkpoint.keep=1 validation.every_ticks=100000 logger.every_ticks=1 experiment=names_tiny data=stage1
      data.path=tables data.held_out_share=0.2 data.batch_size=8 data.micro_batch_size=4 model.network.ko.width=6 model.network.ko.latent_width=4
      model.network.ja.width=6 model.network.ja.latent_width=4 max_ticks=64
    interrupted: [interrupted]
    questions:
    - method: ko.reconstruct
      arguments: &id002
      - [김민준, 이서희]
      - [25, 35]
      answer: [수수, 희 민민 박 희 박]
    - method: ja.reconstruct
      arguments: &id003
      - [さとう まこ, かとう ゆな]
      - [25, 35]
      answer: [とととととととととととととととととととと, ととととととうとととととととと]
  diffuser:
    arguments: threads=1 checkpoint.keep=1 validation.every_ticks=100000 logger.every_ticks=1 experiment=names_tiny data.path=tables
      data.held_out_share=0.2 data.batch_size=8 data.micro_batch_size=4 stage1.max_ticks=96 stage1.data.batch_size=16
      stage1.data.micro_batch_size=8 stage1.model.network.ko.width=6 stage1.model.network.ko.latent_width=4 stage1.model.network.ja.width=6
      stage1.model.network.ja.latent_width=4 model.network.bridge.width=6 model.network.bridge.memory_cells=8 max_ticks=48
    interrupted: [in-stage-1, in-stage-2]
    questions:
    - method: translate
      arguments: &id001
      - [김민준, 이서희, さとう まこ, かとう ゆな]
      - [25, 35, 25, 35]
      answer: [とととととととととととととととととととと, ととと, 수수수 박 수수수수, 민 박민박 수민민수]
    - command: [translate, RUN, 김민준, --age, '25', --seed, '1']
      answer: [とととととととととととととととととととと]
  names-reference:
    arguments: threads=1 checkpoint.keep=1 validation.every_ticks=100000 logger.every_ticks=1 experiment=names_reference
      data.path=tables data.held_out_share=0.2 data.batch_size=8 data.micro_batch_size=4 stage1.max_ticks=96 stage1.data.batch_size=16
      stage1.data.micro_batch_size=8 max_ticks=48 model.lr=0.01 stage1.model.lr=0.01 stage1.model.network.ko.width=6 stage1.model.network.ko.heads=1
      stage1.model.network.ko.latent_width=4 stage1.model.network.ko.latent_vectors=2 stage1.model.network.ko.encoder_layers=1
      stage1.model.network.ko.decoder_layers=1 stage1.model.network.ja.width=6 stage1.model.network.ja.heads=1 stage1.model.network.ja.latent_width=4
      stage1.model.network.ja.latent_vectors=2 stage1.model.network.ja.encoder_layers=1 stage1.model.network.ja.decoder_layers=1
      model.network.bridge.width=6 model.network.bridge.heads=1 model.network.bridge.layers=1 model.network.bridge.sampling_steps=2
    interrupted: [interrupted]
    questions:
    - method: translate
      arguments: *id001
      answer: [きととうゆとうゆとうなとうなととととうゆ, きととうゆとうゆとうなとうなととととうゆ, 김희김희김희김민민민, 김희민민민박민민민민]
  borrowed-stage-1:
    arguments: threads=1 checkpoint.keep=1 validation.every_ticks=100000 logger.every_ticks=1 experiment=names_tiny stage1.run=runs/autoencoder/finished
      max_ticks=48 data.path=tables data.held_out_share=0.2 data.batch_size=8 data.micro_batch_size=4 model.network.bridge.width=6
      model.network.bridge.memory_cells=8
    interrupted: [interrupted]
    questions:
    - method: translate
      arguments: *id001
      answer: [とととととととととととととととととととと, ままままままままままままままままままま, 수수박수수수수수수수, 박 박수수수서서서]
  raised-budget:
    arguments: threads=1 checkpoint.keep=1 validation.every_ticks=100000 logger.every_ticks=1 experiment=names_tiny data=stage1
      data.path=tables data.held_out_share=0.2 data.batch_size=8 data.micro_batch_size=4 model.network.ko.width=6 model.network.ko.latent_width=4
      model.network.ja.width=6 model.network.ja.latent_width=4 max_ticks=64
    interrupted: [interrupted]
    questions:
    - method: ko.reconstruct
      arguments: *id002
      answer: [수수 수수수서서, 박 서박박 민민민민]
    - method: ja.reconstruct
      arguments: *id003
      answer: [ととととととうささいいいいととい, ととと]
  ud-biaffine:
    arguments: threads=1 checkpoint.keep=1 validation.every_ticks=100000 logger.every_ticks=1 experiment=ud_tiny max_ticks=36
      data.max_validation_sentences=2 data.micro_batch_size=3 model.backbone=backbones/bert model.network.character_width=8
      model.network.word_width=12
    interrupted: [interrupted]
    questions:
    - command: [parse, RUN, sentences.txt]
      answer: ['# sent_id = 1', '# text = 猫が本を読む。', "1\t猫\tむ\tADP\t_\t_\t0\troot\t_\tSpaceAfter=No", "2\tが\tが\tADP\t_\t\
          _\t1\tnsubj\t_\tSpaceAfter=No", "3\t本\t本\tPUNCT\t_\t_\t2\tnsubj\t_\tSpaceAfter=No", "4\tを\tむ\tPUNCT\t_\t_\t\
          3\tnsubj\t_\tSpaceAfter=No", "5\t読\tむ\tVERB\t_\t_\t4\tnsubj\t_\tSpaceAfter=No", "6\tむ。\tむむ\tVERB\t_\t_\t3\t\
          nsubj\t_\t_", '', '# sent_id = 2', '# text = 고양이가 잔다.', "1\t고\t고\tPART\t_\t_\t0\troot\t_\tSpaceAfter=No", "2\t\
          양이\t양이\tPUNCT\t_\t_\t1\tnsubj\t_\tSpaceAfter=No", "3\t가\tむ\tVERB\t_\t_\t2\tnsubj\t_\t_", "4\t잔\tむ\tPUNCT\t_\t\
          _\t3\tnsubj\t_\tSpaceAfter=No", "5\t다.\t다む\tPUNCT\t_\t_\t4\tnsubj\t_\t_", '']
  ud-embeds:
    arguments: threads=1 checkpoint.keep=1 validation.every_ticks=100000 logger.every_ticks=1 experiment=ud_tiny max_ticks=36
      data.max_validation_sentences=2 data.micro_batch_size=3 model=ud_embeds model.backbone=backbones/gpt2
    interrupted: [interrupted]
    questions:
    - command: [parse, RUN, sentences.txt]
      answer: ['# sent_id = 1', '# text = 猫が本を読む。', "1\t猫\t_\tNOUN\t_\t_\t0\troot\t_\tSpaceAfter=No", "2\tが本を\t_\tADP\t\
          _\t_\t1\tcase\t_\tSpaceAfter=No", "3\t読む\t_\tADP\t_\t_\t1\tcase\t_\tSpaceAfter=No", "4\t。\t_\tADP\t_\t_\t3\t\
          case\t_\t_", '', '# sent_id = 2', '# text = 고양이가 잔다.', "1\t고\t_\tNOUN\t_\t_\t4\tnsubj\t_\tSpaceAfter=No", "2\t\
          양이\t_\tPUNCT\t_\t_\t1\tpunct\t_\tSpaceAfter=No", "3\t가\t_\tVERB\t_\t_\t0\troot\t_\t_", "4\t잔다.\t_\tPUNCT\t_\t\
          _\t3\tpunct\t_\t_", '']
  ctc:
    arguments: threads=1 checkpoint.keep=1 validation.every_ticks=100000 logger.every_ticks=1 experiment=speech_tiny data.batch_size=4
      data.micro_batch_size=2 data.max_validation_clips=2 data.ngram_order=3 max_ticks=24 data.mel_bands=20 model.network.channels=2
      model.network.width=8 model.network.letter_bonus=4 +callbacks.statistics={_target_:koja.hooks.ActivationStatistics,layers:[network.head]}
    interrupted: [interrupted]
    questions:
    - command: [transcribe, RUN, clip.wav]
      answer: ["clip.wav\tなな さん"]
  wav2vec2:
    arguments: threads=1 checkpoint.keep=1 validation.every_ticks=100000 logger.every_ticks=1 experiment=speech_wav2vec2
      data.batch_size=4 data.micro_batch_size=2 data.max_validation_clips=2 data.ngram_order=3 max_ticks=24 data.backbone=backbones/wav2vec2
      model.network.frozen_layers=1 model.network.beam=2 model.lr=0.01
    interrupted: [interrupted]
    questions:
    - command: [transcribe, RUN, clip.wav]
      answer: ["clip.wav\tはち はち はち"]
  progan:
    arguments: threads=1 checkpoint.keep=1 validation.every_ticks=100000 logger.every_ticks=1 experiment=gan_tiny data.images_per_stage={8:16,16:32}
      data.batch_size=8 data.micro_batch_size=4 data.validation_images=4 model.network.latent_size=4 model.network.max_channels=4
      model.network.conditional=true model.loss.r1_every=2
    interrupted: [interrupted]
    questions:
    - method: sample
      arguments: &id004 [1]
      tolerance: 1
      answer:
      - - - [16, 67, 0, 79, 191, 136, 28, 29, 53, 29, 70, 119, 248, 255, 30, 229]
          - [0, 0, 0, 5, 0, 16, 28, 35, 28, 13, 23, 51, 113, 122, 161, 242]
          - [46, 7, 10, 8, 4, 255, 222, 176, 97, 100, 74, 140, 213, 203, 186, 255]
          - [80, 77, 11, 18, 43, 161, 210, 157, 105, 107, 90, 158, 190, 165, 135, 209]
          - [88, 37, 56, 71, 71, 145, 195, 178, 187, 165, 106, 146, 117, 213, 158, 240]
          - [76, 130, 146, 103, 86, 134, 174, 178, 185, 153, 113, 92, 139, 246, 192, 238]
          - [184, 212, 176, 150, 125, 155, 180, 182, 174, 161, 126, 76, 26, 216, 144, 216]
          - [223, 229, 186, 161, 150, 165, 180, 175, 168, 165, 153, 137, 115, 249, 164, 241]
          - [255, 255, 168, 149, 153, 147, 161, 166, 140, 115, 87, 92, 69, 190, 207, 255]
          - [255, 240, 151, 155, 157, 158, 174, 182, 153, 115, 90, 70, 81, 175, 201, 246]
          - [188, 205, 116, 162, 108, 168, 195, 180, 170, 155, 111, 173, 174, 207, 243, 248]
          - [92, 159, 170, 139, 80, 123, 166, 140, 160, 190, 51, 139, 99, 175, 213, 243]
          - [95, 255, 173, 164, 168, 255, 236, 201, 255, 99, 0, 2, 63, 192, 191, 241]
          - [119, 255, 167, 184, 241, 255, 255, 255, 248, 34, 0, 0, 149, 230, 196, 239]
          - [190, 255, 178, 165, 205, 203, 226, 243, 200, 65, 131, 0, 0, 172, 167, 218]
          - [233, 255, 241, 213, 219, 229, 237, 255, 255, 222, 145, 0, 0, 158, 239, 222]
        - - [189, 125, 166, 127, 0, 0, 144, 182, 129, 152, 134, 121, 9, 0, 179, 162]
          - [232, 176, 155, 157, 165, 98, 149, 164, 155, 170, 156, 145, 107, 129, 131, 127]
          - [255, 199, 155, 163, 147, 31, 96, 141, 140, 138, 143, 115, 31, 99, 114, 72]
          - [145, 146, 170, 158, 133, 61, 93, 143, 137, 131, 140, 131, 60, 116, 164, 197]
          - [139, 173, 166, 155, 140, 99, 77, 108, 116, 131, 149, 146, 132, 57, 115, 138]
          - [101, 114, 124, 138, 133, 113, 94, 105, 100, 115, 130, 129, 66, 0, 55, 155]
          - [98, 111, 117, 133, 138, 117, 108, 109, 111, 126, 143, 159, 178, 0, 78, 212]
          - [21, 36, 98, 116, 116, 110, 105, 107, 106, 119, 122, 126, 130, 0, 64, 171]
          - [0, 0, 117, 130, 118, 115, 111, 106, 114, 137, 131, 117, 126, 25, 31, 138]
          - [0, 0, 116, 136, 118, 111, 113, 104, 114, 177, 149, 149, 148, 17, 63, 163]
          - [0, 0, 134, 127, 107, 47, 95, 93, 110, 175, 132, 118, 87, 0, 25, 140]
          - [24, 0, 120, 181, 138, 113, 106, 103, 121, 170, 157, 151, 33, 0, 82, 143]
          - [0, 0, 122, 137, 157, 112, 108, 103, 108, 203, 176, 167, 9, 0, 83, 139]
          - [0, 1, 119, 74, 22, 15, 0, 20, 117, 168, 208, 207, 0, 0, 81, 148]
          - [0, 84, 114, 111, 70, 102, 29, 0, 104, 163, 255, 241, 112, 0, 48, 187]
          - [0, 52, 110, 104, 86, 68, 37, 0, 8, 110, 255, 169, 167, 0, 0, 151]
        - - [255, 255, 255, 255, 25, 57, 255, 255, 255, 255, 255, 255, 171, 140, 255, 254]
          - [255, 255, 255, 255, 187, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 221]
          - [229, 255, 255, 255, 255, 213, 255, 255, 255, 255, 255, 255, 255, 255, 255, 174]
          - [255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255]
          - [255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 245]
          - [255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 129, 255, 252]
          - [255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 238, 255, 255]
          - [255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 166, 255, 255]
          - [203, 212, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 219]
          - [104, 170, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255]
          - [168, 68, 255, 255, 255, 243, 255, 255, 255, 255, 255, 255, 255, 236, 247, 242]
          - [0, 126, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 167, 129, 255, 244]
          - [147, 98, 255, 255, 255, 245, 255, 255, 239, 255, 255, 255, 92, 80, 255, 249]
          - [202, 189, 255, 255, 246, 180, 189, 224, 242, 255, 255, 255, 65, 8, 255, 247]
          - [157, 255, 255, 255, 255, 255, 255, 242, 255, 255, 211, 255, 236, 9, 255, 255]
          - [240, 197, 242, 255, 255, 255, 212, 157, 192, 255, 251, 255, 232, 12, 211, 255]
  progan-wgan-gp:
    arguments: threads=1 checkpoint.keep=1 validation.every_ticks=100000 logger.every_ticks=1 experiment=gan_tiny data.images_per_stage={8:16,16:32}
      data.batch_size=8 data.micro_batch_size=4 data.validation_images=4 model.network.latent_size=4 model.network.max_channels=4
      gan_loss=wgan_gp
    interrupted: [interrupted]
    questions:
    - method: sample
      arguments: *id004
      tolerance: 1
      answer:
      - - - [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0]
          - [0, 0, 0, 0, 0, 0, 0, 7, 0, 0, 0, 0, 0, 0, 0, 0]
          - [0, 0, 0, 0, 0, 97, 16, 0, 0, 0, 0, 0, 0, 0, 0, 0]
          - [0, 0, 0, 0, 2, 60, 0, 0, 0, 0, 0, 0, 0, 36, 0, 0]
          - [25, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 17, 0, 0]
          - [20, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0]
          - [45, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0]
          - [123, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0]
          - [255, 100, 17, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0]
          - [175, 141, 30, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0]
          - [98, 76, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 69, 0, 0]
          - [175, 105, 15, 0, 0, 0, 0, 0, 0, 0, 0, 0, 32, 109, 0, 11]
          - [158, 80, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 47, 0, 0, 95]
          - [23, 20, 0, 0, 0, 0, 0, 0, 0, 0, 0, 16, 215, 0, 82, 29]
          - [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 209, 177, 5, 60]
          - [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 166, 148, 151, 46]
        - - [0, 0, 0, 0, 0, 1, 0, 0, 0, 0, 10, 25, 0, 0, 14, 36]
          - [93, 0, 46, 58, 65, 0, 0, 0, 1, 71, 43, 36, 55, 67, 75, 38]
          - [171, 49, 74, 94, 0, 0, 76, 0, 87, 84, 0, 47, 88, 111, 75, 75]
          - [224, 44, 0, 55, 0, 0, 70, 50, 101, 17, 64, 75, 12, 0, 33, 118]
          - [147, 25, 35, 65, 50, 5, 81, 78, 78, 45, 93, 72, 0, 0, 111, 93]
          - [115, 91, 79, 73, 72, 40, 60, 53, 87, 71, 104, 72, 16, 56, 51, 74]
          - [144, 106, 55, 29, 71, 88, 75, 71, 102, 59, 84, 52, 0, 68, 67, 27]
          - [173, 175, 77, 31, 45, 90, 55, 65, 98, 36, 80, 71, 0, 0, 66, 107]
          - [59, 0, 178, 99, 57, 82, 57, 22, 99, 80, 83, 95, 0, 0, 105, 53]
          - [0, 0, 255, 76, 70, 76, 46, 0, 72, 59, 73, 93, 55, 0, 174, 0]
          - [0, 0, 126, 78, 63, 78, 16, 34, 0, 48, 50, 124, 0, 0, 0, 89]
          - [0, 0, 135, 84, 74, 93, 56, 28, 52, 63, 61, 100, 0, 0, 109, 7]
          - [0, 0, 105, 139, 32, 0, 75, 67, 85, 91, 76, 12, 0, 0, 0, 0]
          - [0, 0, 92, 107, 55, 0, 77, 85, 72, 87, 91, 0, 158, 0, 0, 5]
          - [94, 93, 0, 24, 42, 117, 30, 92, 0, 60, 73, 0, 88, 145, 0, 0]
          - [81, 113, 86, 0, 11, 28, 92, 101, 78, 55, 105, 0, 0, 0, 0, 255]
        - - [255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255]
          - [255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255]
          - [5, 255, 255, 255, 255, 255, 96, 255, 255, 255, 255, 255, 255, 255, 255, 255]
          - [203, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 218, 255]
          - [27, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255]
          - [61, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255]
          - [37, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255]
          - [0, 239, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 185, 255]
          - [255, 255, 0, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 182, 255]
          - [255, 255, 0, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255]
          - [255, 255, 114, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255]
          - [255, 255, 27, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 253]
          - [255, 255, 179, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 217]
          - [255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 211, 255, 255, 181]
          - [95, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 28, 255, 255]
          - [122, 92, 255, 255, 255, 255, 242, 241, 255, 255, 255, 255, 255, 255, 255, 157]
  sae:
    arguments: threads=1 checkpoint.keep=1 validation.every_ticks=100000 logger.every_ticks=1 experiment=sae_tiny data.path=corpus.txt
      data.unit=line data.backbone=backbones/gpt2 max_ticks=192 data.held_out_share=0.2 data.batch_size=32 data.micro_batch_size=16
      model.network.latents=16 model.dead_after_tokens=32 model.auxiliary_k=2
    interrupted: [interrupted]
    questions:
    - command: [features, RUN, --count, '2', --examples, '1', --json]
      answer:
      - number: 8
        frequency: 0.3343283534049988
        examples:
        - {activation: 1.3892756700515747, before: The river ru, token: n, after: 's by '}
        promotes: [n, "\b", '`', H, W, �, "\x11", '?']
      - number: 11
        frequency: 0.2597014904022217
        examples:
        - {activation: 1.2960047721862793, before: The river en, token: d, after: 's at '}
        promotes: [�, d, "\x1A", �, M, C, �, "\r"]
    - command: [steer, RUN, The, --feature, '1', --strength, '3', --tokens, '8']
      answer: ["���\e\e\e��"]
  from-datasets:
    arguments: threads=1 checkpoint.keep=1 validation.every_ticks=100000 logger.every_ticks=1 --config-dir conf model=classifier
      data.path=points max_ticks=64 validation.every_ticks=16 data=from_datasets +callbacks.ema._target_=pytorch_lightning.callbacks.EMAWeightAveraging
    interrupted: [interrupted]
    questions:
    - method: forward
      arguments: &id005
      - - [0.5, -0.25, 1.0]
        - [-1.0, 0.0, 0.25]
      tensor: true
      answer:
      - [0.3612319827079773, 0.5125004649162292]
      - [-0.03564506769180298, 0.08317208290100098]
    - command: [evaluate, RUN, --data, points, --json]
      answer: {test/loss: 0.8564091069357735}
  from-data-module:
    arguments: threads=1 checkpoint.keep=1 validation.every_ticks=100000 logger.every_ticks=1 --config-dir conf model=classifier
      data.path=points max_ticks=64 validation.every_ticks=16 data=from_data_module bitwise=true
    interrupted: [interrupted]
    questions:
    - method: forward
      arguments: *id005
      tensor: true
      answer:
      - [-0.18025724589824677, 1.3495008945465088]
      - [-0.0010244660079479218, 0.04257702827453613]
    - command: [evaluate, RUN, --data, points, --json]
      answer: {test/loss: 1.037748064313616}
  starter:
    arguments: threads=1 checkpoint.keep=1 validation.every_ticks=100000 logger.every_ticks=1 --config-dir spirals/conf
      data=spirals model.width=8 max_ticks=384 validation.every_ticks=96
    interrupted: [interrupted]
    questions:
    - method: forward
      arguments:
      - - [0.5, -0.25]
        - [-1.0, 1.5]
      tensor: true
      answer:
      - [-0.05017302930355072, -0.03290124237537384, -0.006686091423034668]
      - [0.13548913598060608, -0.3357580900192261, -0.07749728858470917]
    - command: [evaluate, RUN, --json]
      answer: {val/accuracy: 0.6250000119209289}
sweeps:
  grid:
    arguments: threads=1 checkpoint.keep=1 validation.every_ticks=100000 logger.every_ticks=1 -m experiment=names_tiny
      data.path=tables data.held_out_share=0.2 data.batch_size=8 data.micro_batch_size=4 stage1.max_ticks=96 stage1.data.batch_size=16
      stage1.data.micro_batch_size=8 stage1.model.network.ko.width=6 stage1.model.network.ko.latent_width=4 stage1.model.network.ja.width=6
      stage1.model.network.ja.latent_width=4 model.network.bridge.width=6 model.network.bridge.memory_cells=8 max_ticks=32
      model.lr=0.01,0.02 sweep.share_stage1=true
    interrupted: [interrupted]
    questions: []
  search:
    arguments: threads=1 checkpoint.keep=1 validation.every_ticks=100000 logger.every_ticks=1 -m --config-dir spirals/conf
      data=spirals model.width=8 max_ticks=384 model.lr=interval(0.01,0.05) sweep.trials=3
    interrupted: [interrupted]
    questions: []
