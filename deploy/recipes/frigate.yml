# For Frigate's config.yml. Each detector has one picture in flight, so several make a batch.
detectors:
  pillion0: &pillion
    type: zmq
    endpoint: ipc:///run/pillion/frigate.sock
  pillion1: *pillion
  pillion2: *pillion
  pillion3: *pillion

model:
  path: /config/model_cache/yolo.onnx
  labelmap_path: /labelmap/coco-80.txt
  model_type: yolo-generic
  width: 320
  height: 320
  input_tensor: nchw
  input_dtype: float
