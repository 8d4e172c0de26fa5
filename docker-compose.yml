# docker compose up                  serve the bundles in ./bundles on a GPU, at 127.0.0.1:3000
# docker compose --profile cpu up    the same on the CPU
# docs/reference/deployment.md has the settings.
name: dropserve

x-confined: &confined
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped

x-replica: &replica
  <<: *confined
  user: "10001:10001"
  read_only: true
  init: true
  environment:
    # Passed on where it is set, and then required of every caller.
    DROPSERVE_API_KEY:
  volumes:
    - type: bind
      source: ${BUNDLES:-./bundles}
      target: /bundles
      read_only: true
      bind: { create_host_path: false }
    # It holds a spare copy of each bundle, so it is on disk.
    - /tmp
  networks:
    default:
      aliases: [replicas]
  # The proxy finds replicas as they come, and outlives their last requests.
  depends_on: [proxy]
  stop_grace_period: 70s
  healthcheck:
    test:
      - CMD
      - python
      - -c
      - >-
        import http.client as h; c = h.HTTPConnection('127.0.0.1', 3000, 4);
        c.request('GET', '/readyz'); exit(c.getresponse().status != 200)
    interval: 10s
    timeout: 5s
    start_period: 5m

services:
  gpu:
    <<: *replica
    # The empty name is the profile that is active when none is chosen.
    profiles: ["", gpu]
    build: { context: ., dockerfile: deploy/Dockerfile, args: { GROUP: serve-cuda } }
    # No key is demanded, since the only published port is on loopback.
    command: [--device, cuda, --allow-unauthenticated]
    deploy:
      replicas: ${REPLICAS:-1}
      resources:
        reservations:
          devices:
            - { driver: nvidia, count: "${GPUS:-1}", capabilities: [gpu] }

  cpu:
    <<: *replica
    profiles: [cpu]
    build: { context: ., dockerfile: deploy/Dockerfile, args: { GROUP: serve } }
    command: [--device, cpu, --allow-unauthenticated]
    deploy:
      replicas: ${REPLICAS:-1}

  proxy:
    <<: *confined
    image: nginx:1.28-alpine
    user: "101:101"
    read_only: true
    ports: ["127.0.0.1:${PORT:-3000}:8080"]
    volumes:
      - ./deploy/nginx.conf:/etc/nginx/nginx.conf:ro
      - /tmp

  prometheus:
    <<: *confined
    profiles: [prometheus]
    image: prom/prometheus:v3.5.0
    user: "65534:65534"
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./deploy/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - prometheus:/prometheus
    configs:
      - { source: api-key, target: /etc/prometheus/api-key }

configs:
  api-key:
    content: ${DROPSERVE_API_KEY:-none}

volumes:
  prometheus:
