terraform {
  required_providers {
    qsbx = { source = "qsbx.invalid/qsbx/qsbx" }
  }
}

data "qsbx_image" "base" {
  name = "base"
}

resource "qsbx_volume" "work" {
  name = "work"
  size = "1G"
}

resource "qsbx_sandbox" "dev" {
  name    = "dev"
  image   = data.qsbx_image.base.name
  memory  = "256M"
  allow   = ["example.com:443"]
  ttl     = "8h"
  volumes = { "/data" = qsbx_volume.work.id }
}
