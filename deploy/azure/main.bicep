metadata description = 'A machine with one T4 GPU, for learning CUDA with Headrace. See docs/reference/azure.md.'

import { cloudConfig } from 'first-boot.bicep'

@description('The one IPv4 address that may reach SSH, such as 203.0.113.7.')
@minLength(7)
@maxLength(15)
param sshAddress string

@description('The text of your public key, such as that of ~/.ssh/id_ed25519.pub.')
@minLength(80)
param sshKey string

@description('A git URL of Headrace that can be fetched without a password.')
@minLength(1)
param repository string

@description('A branch, a tag or a whole commit hash.')
@minLength(1)
param revision string = 'HEAD'

// Not a time and a zone as text: a slip in those fails only once the machine exists, and leaves it on.
@description('The hour, in UTC, at which the machine is shut down each day.')
@minValue(0)
@maxValue(23)
param shutdownHour int = 23

@description('Whether to add an Xfce desktop, reached over xrdp through the SSH tunnel.')
param desktop bool = false

@description('Your name on the machine.')
param user string = 'learner'

@description('A region where you have the quota.')
param location string = resourceGroup().location

var name = 'headrace'

resource firewall 'Microsoft.Network/networkSecurityGroups@2023-09-01' = {
  name: name
  location: location
  properties: {
    securityRules: [
      {
        name: 'ssh'
        properties: {
          priority: 100
          direction: 'Inbound'
          access: 'Allow'
          protocol: 'Tcp'
          // The suffix also makes Azure refuse a range, or a tag such as Internet.
          sourceAddressPrefix: '${sshAddress}/32'
          sourcePortRange: '*'
          destinationAddressPrefix: '*'
          destinationPortRange: '22'
        }
      }
      {
        // Azure's default rules would admit the rest of the virtual network.
        name: 'nothing-else'
        properties: {
          priority: 4096
          direction: 'Inbound'
          access: 'Deny'
          protocol: '*'
          sourceAddressPrefix: '*'
          sourcePortRange: '*'
          destinationAddressPrefix: '*'
          destinationPortRange: '*'
        }
      }
    ]
  }
}

resource network 'Microsoft.Network/virtualNetworks@2023-09-01' = {
  name: name
  location: location
  properties: {
    addressSpace: { addressPrefixes: ['10.0.0.0/24'] }
    subnets: [{ name: name, properties: { addressPrefix: '10.0.0.0/24' } }]
  }
}

resource address 'Microsoft.Network/publicIPAddresses@2023-09-01' = {
  name: name
  location: location
  sku: { name: 'Standard' }
  properties: { publicIPAllocationMethod: 'Static' }
}

resource card 'Microsoft.Network/networkInterfaces@2023-09-01' = {
  name: name
  location: location
  properties: {
    networkSecurityGroup: { id: firewall.id }
    ipConfigurations: [
      {
        name: name
        properties: {
          subnet: { id: network.properties.subnets[0].id }
          publicIPAddress: { id: address.id }
        }
      }
    ]
  }
}

// With no securityProfile there is no Secure Boot, which would refuse the driver that DKMS builds.
resource machine 'Microsoft.Compute/virtualMachines@2023-09-01' = {
  name: name
  location: location
  properties: {
    hardwareProfile: { vmSize: 'Standard_NC4as_T4_v3' }
    storageProfile: {
      imageReference: { publisher: 'Canonical', offer: 'ubuntu-24_04-lts', sku: 'server', version: 'latest' }
      osDisk: {
        createOption: 'FromImage'
        deleteOption: 'Delete'
        diskSizeGB: 128
        managedDisk: { storageAccountType: 'StandardSSD_LRS' }
      }
    }
    osProfile: {
      computerName: name
      adminUsername: user
      customData: base64(cloudConfig(repository, revision, user, desktop))
      linuxConfiguration: {
        disablePasswordAuthentication: true
        ssh: { publicKeys: [{ path: '/home/${user}/.ssh/authorized_keys', keyData: sshKey }] }
      }
    }
    networkProfile: { networkInterfaces: [{ id: card.id }] }
    diagnosticsProfile: { bootDiagnostics: { enabled: true } }
  }
}

// Azure deallocates the machine, which a shutdown from inside would not. It demands this very name.
resource shutdown 'Microsoft.DevTestLab/schedules@2018-09-15' = {
  name: 'shutdown-computevm-${machine.name}'
  location: location
  properties: {
    status: 'Enabled'
    taskType: 'ComputeVmShutdownTask'
    targetResourceId: machine.id
    dailyRecurrence: { time: '${padLeft(shutdownHour, 2, '0')}00' }
    timeZoneId: 'UTC'
  }
}

@description('Logs in, with tunnels to JupyterLab and the desktop.')
output ssh string = 'ssh -L 8888:127.0.0.1:8888${desktop ? ' -L 13389:127.0.0.1:3389' : ''} ${user}@${address.properties.ipAddress}'
