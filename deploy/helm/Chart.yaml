apiVersion: v2
name: headrace
description: Replicas of one language model, served by Headrace on Triton Inference Server
version: 0.1.0
appVersion: 0.1.0
